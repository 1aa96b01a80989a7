"""The experts' work on one device, and the exchange of tokens between devices.

A buffer has a fixed size, and a router's choices have none. So each step of the work has room for a load that is a
little above even, and runs as plain matmuls and collectives. What finds no room is done afterwards, in a loop that
turns only as often as it must and reuses one small buffer. No token is dropped, and memory never depends on the load.
"""
