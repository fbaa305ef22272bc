"""Writing a build as a C file and its header."""
