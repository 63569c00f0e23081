"""Ray Serve gives each replica a gRPC port on every interface, and no setting changes that."""


def set_up():
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, "127.0.0.1:0")
