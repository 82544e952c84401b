"""How far an 8-bit optimizer's update is from the exact one, on the gradients of real training.

With u the update that float64 state gives, and w the optimizer's on the same gradients and weights:

  error    |w - u| / |u|, over all steps and elements
  drift    the same for the sums of w and u over the steps: the error that does not average out
  spike    max |w| / max |u|
  flipped  for Lion, whose updates are signs: the share of the nonzero u where w is the opposite
  stopped  for Lion: the share where w is zero

No update is fed back, so this measures the stored state. scripts/converge measures the loss.
"""
