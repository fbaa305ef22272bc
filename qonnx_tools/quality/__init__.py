"""How near a result is to its original, measured so that nothing hides, and which layer is at fault."""
