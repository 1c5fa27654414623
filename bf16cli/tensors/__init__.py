"""One Tensor type, whatever holds the elements, and views of it."""
