"""The public functions, which the command calls too. `bf16cli` exports them."""
