"""How protocol 1 reads its data. It is frozen: any change would give its runs other tokens."""
