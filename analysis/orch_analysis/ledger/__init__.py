"""The ledger of a job's time, its cells, and the one type of loss."""
