"""The Files and Batches APIs.

The routes only read and change the `catalog`. The `runner` gives each unfinished batch to a `job`,
whose `feeder` sends its `lines` through the ordinary routes and keeps the results in a `journal`.
"""
