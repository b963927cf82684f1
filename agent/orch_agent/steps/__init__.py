"""Ways to find step boundaries in a loop that does not mark them."""
