"""Tools that read or rewrite jaxprs. Nothing else imports `jax.extend`, which may change."""
