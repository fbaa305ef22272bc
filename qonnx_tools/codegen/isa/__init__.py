"""A folder of microkernels for each instruction set. The same file name has the same job in each."""
