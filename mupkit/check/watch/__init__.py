"""Watch a training loop that mupkit does not run. This needs only torch 2.3 and Python 3.10.

`passes` and `backward` see the training passes, and `tensors` the weights that these run with and
the gradients that reach them. An update is how a weight moved from one pass to the next. Where a
torch optimizer made it, `steps` and `optimizers` add its settings, and `masters` its more precise
copy of the weight. `movement` puts one step together, and `watcher` makes a record of all.
"""
