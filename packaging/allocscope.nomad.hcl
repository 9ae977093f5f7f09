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

job "allocscope" {
  type        = "system"
  datacenters = var.datacenters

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
        args    = ["-IB", "-m", "allocscope", "run"]
      }

      env {
        ALLOCSCOPE_WEB_LISTEN_ADDRESS = "${NOMAD_ADDR_metrics}"
        GLIBC_TUNABLES                = "glibc.malloc.tcache_count=0"
        # The host's trust store, for an https NOMAD_ADDR: Debian's, then Red Hat's.
        SSL_CERT_DIR  = "/etc/ssl/certs"
        SSL_CERT_FILE = "/etc/pki/tls/cert.pem"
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
