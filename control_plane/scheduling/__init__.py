"""Pure decisions, shared by the live system and the simulator: no socket, tensor or clock."""
