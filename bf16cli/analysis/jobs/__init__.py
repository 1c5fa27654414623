"""How inputs are paired, cut into batches and computed on."""
