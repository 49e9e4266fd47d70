"""What a Plan's step would move, hold and take, from its own program and traced graphs."""
