"""One file for each family's way of writing tool calls. `registry` lists them."""
