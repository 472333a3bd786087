"""Planning the layered matmul: problem, blueprint, rules, the kernel's constants, and the named algorithms."""
