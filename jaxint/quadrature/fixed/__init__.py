"""Rules with a set number of nodes: composite rules, Gauss rules and exact sums."""
