"""Protocol 2, which new runs get. `docs/incentives.md` explains its proof of work and its pay."""
