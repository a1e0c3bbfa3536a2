"""One module for each command. A command parses its options, calls one library function and prints the result."""
