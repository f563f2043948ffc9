"""Elastic jobs, which go on when hosts come and go.

Neither MPI nor TensorFlow's collectives outlive a lost worker, so a job changes size by a restart.
Its state does not depend on the layout, and so neither does its result. A *standby* on each host
makes the restart cheap: it keeps recent snapshots, and a process that has imported TensorFlow.
"""
