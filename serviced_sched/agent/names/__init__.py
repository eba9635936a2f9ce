"""DNS for services: what is known of them, the answers, and the sockets."""
