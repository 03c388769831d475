"""The planner, which turns a graph of nodes into passes over memory."""
