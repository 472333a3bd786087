"""The parts of a GPU that both CPU backends share: memory, mbarriers, tensor copies, and the text of a fault."""
