# The service's config file: webhook receivers and monitors' settings. See docs/operations.md.
# A receiver's URL is a secret, so name a mounted file rather than writing it here.
#
# receivers:
#   - {name: on-call, url: {file: /run/secrets/webhook_url}}
monitors: {}
