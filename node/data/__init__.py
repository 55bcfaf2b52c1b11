"""Text, tokens, and which sequences a block assigns to whom."""
