"""`chunked_vmap` and `chunked_mean`, and the one way in which the package cuts a batch into chunks.

mapping          the two public functions
batch            reads `in_axes`
sample_program   the function of one sample, split into what runs once and what runs for each chunk
sizes            estimates of the memory that one sample needs
backward_passes  tells whether a gradient may be taken in parts
spread           how the batch lies on the devices
chunk_size       how many samples to take at once
chunks           cuts the batch, and joins the results
loops            the loop that stacks results
means            the loop that averages them, along with their gradient
late_derivative  lets that loop choose how to be differentiated
"""
