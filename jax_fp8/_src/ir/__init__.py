"""A traced function as a graph, and the means to learn facts about it."""
