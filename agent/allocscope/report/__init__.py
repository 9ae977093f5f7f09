"""`allocscope report`: what each task should reserve, from Nomad and Prometheus."""
