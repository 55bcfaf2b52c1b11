"""What a node does when something outside it fails: naming the cause, reporting and retrying."""
