"""Plain operations that need no Megatron. Importing them patches nothing."""
