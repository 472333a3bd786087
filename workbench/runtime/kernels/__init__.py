"""How each kind of kernel turns a launch's arguments into code and bytes: a module for each language."""
