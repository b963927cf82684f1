"""Makes one account of all that a job loses, prices it, and puts it into words."""
