"""The inference service. `http` and `engine` run in the API process, and `worker` in each worker process."""
