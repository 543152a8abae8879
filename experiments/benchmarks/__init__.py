"""Times this package, alone or beside other libraries. docs/speed.md has the method and the measurements."""
