"""What more can be told of the stock decoder, whose blocks are known by name."""
