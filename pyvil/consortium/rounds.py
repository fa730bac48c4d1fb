"""PTG's rounds between a centre and sites that keep their images, over any transport.

In a round each site steps its own guide, and the centre aggregates those (Algorithm 1). The step of
the invariant guide on the merged batch is the mean of the sites' gradients, which come with their
next reply. The centre keeps every guide and optimiser, so a site has nothing to lose in a crash.
"""
