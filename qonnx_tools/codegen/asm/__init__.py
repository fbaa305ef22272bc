"""Writing functions in assembly: what the assemblers of all instruction sets share."""
