"""What a forward pass left in autograd: its nodes, their modules and their derivatives."""
