# Runs allocscope on every Linux client, and registers the service `allocscope` for Prometheus.
# The clients must run as root with raw_exec enabled. Put the archive from `make package` on a web server:
#
#   nomad job run -var archive=URL -var sha256=SUM allocscope.nomad.hcl

variable "archive" {
  description = "The URL of allocscope-VERSION-linux-ARCH.tar.gz."
  type        = string
}

variable "sha256" {
  description = "The archive's checksum. Required, because its contents run as root."
  type        = string
}

variable "datacenters" {
  description = "Nomad before 1.5 needs them by name."
  type        = list(string)
  default     = ["*"]
}

variable "service_provider" {
  description = "consul or nomad."
  type        = string
  default     = "consul"
}

variable "environment" {
  description = "More settings, such as NOMAD_ADDR, NOMAD_CACERT or ALLOCSCOPE_WEB_CONFIG_FILE. Not the token."
  type        = map(string)
  default     = {}
}

variable "token_variable" {
  description = "A Nomad variable whose item `token` is the Nomad token. Without one: /etc/allocscope/nomad-token."
  type        = string
  default     = ""
}

job "allocscope" {
  type        = "system"
  datacenters = var.datacenters
  # Delete this line for a `nomad` command before 1.6, which knows no pools.
  node_pool = "all"

  constraint {
    attribute = "${attr.kernel.name}"
    value     = "linux"
  }

  group "allocscope" {
    network {
      port "metrics" {
        static = 14646
      }
    }

    # History takes up to 256 MB of this, and stays when the job is updated.
    ephemeral_disk {
      size   = 400
      sticky = true
    }

    restart {
      mode = "delay"
    }

    task "allocscope" {
      # The other drivers hide the host's processes, cgroups or network.
      driver = "raw_exec"

      artifact {
        source = var.archive

        options {
          checksum = "sha256:${var.sha256}"
        }
      }

      config {
        command = "${NOMAD_TASK_DIR}/allocscope/bin/python3"
        args    = ["-sPB", "-m", "allocscope", "run"]
      }

      env = merge({
        ALLOCSCOPE_WEB_LISTEN_ADDRESS = "$${NOMAD_ADDR_metrics}"
        ALLOCSCOPE_HISTORY_DIR        = "$${NOMAD_ALLOC_DIR}/data/history"
        CREDENTIALS_DIRECTORY         = var.token_variable == "" ? "/etc/allocscope" : "$${NOMAD_SECRETS_DIR}"
        # These two let memory go back to the system after a burst of allocations.
        PYTHONMALLOC   = "malloc"
        GLIBC_TUNABLES = "glibc.malloc.tcache_count=0"
        # A raw_exec task would inherit these from the Nomad agent.
        PYTHONHOME = ""
        PYTHONPATH = ""
        # The host's trust store, for an https NOMAD_ADDR: Debian's, then Red Hat's.
        SSL_CERT_DIR  = "/etc/ssl/certs"
        SSL_CERT_FILE = "/etc/pki/tls/cert.pem"
      }, var.environment)

      dynamic "template" {
        for_each = compact([var.token_variable])

        content {
          data        = "{{ with nomadVar ${jsonencode(template.value)} }}{{ .token }}{{ end }}"
          destination = "secrets/nomad-token"
          perms       = "600"
        }
      }

      service {
        name     = "allocscope"
        port     = "metrics"
        provider = var.service_provider
      }

      resources {
        cpu    = 50
        memory = 256
      }
    }
  }
}
