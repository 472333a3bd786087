"""What both CPU backends share of the machine: memory, mbarriers, tensor copies and the form of a fault."""
