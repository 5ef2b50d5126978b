"""What the frameworks' layers compute, on jaxconv's ops. Nothing here imports a framework early."""
