"""From a Program to scalar expressions: index algebra, the primitive graph, and its evaluation."""
