"""`megafp8 audit`: what FP8 does to a checkpoint's loss and gradients, which layers are to blame, and what helps."""
