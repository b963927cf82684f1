"""The causes that a finding can have: how each is found, told apart, shown and remedied."""
