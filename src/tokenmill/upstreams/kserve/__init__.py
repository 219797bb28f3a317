"""The KServe v2 protocol, as Triton speaks it. We both serve it and front servers that do."""
