"""What the compiler made of a function, as a table and as a page."""
