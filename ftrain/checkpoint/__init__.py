"""State on disk, in our format; and weights to and from the formats of other tools."""
