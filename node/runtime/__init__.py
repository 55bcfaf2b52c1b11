"""What all parts of a running node build on: ports to the outside, tasks, retries and reports."""
