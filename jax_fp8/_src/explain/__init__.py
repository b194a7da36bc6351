"""`explain`: what a rewrite would do to each dot and each weight."""
