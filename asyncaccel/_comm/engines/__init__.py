"""Moving single messages between ranks: through MPI, or through memory where ranks are threads."""
