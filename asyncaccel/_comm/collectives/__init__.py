"""Operations that all ranks take part in: local, then MPI once for each process, then local."""
