{{- /* Refuses bad values that the schema cannot detect or explain. This file renders nothing. */ -}}
{{- $problems := list }}
{{- $workers := .Values.workers }}
{{- $zookeeper := .Values.zookeeper }}
{{- $secret := .Values.auth.existingSecret }}
{{- $outside := include "serviced-sched.outsideService" . }}

{{- /* The bare name is for an image that is on the nodes already. It is not ours on Docker Hub. */}}
{{- $isNotOurs := and (eq .Values.image.repository "serviced-sched") (ne .Values.image.pullPolicy "Never") }}
{{- if or (not .Values.image.repository) $isNotOurs }}
{{- $problems = append $problems "image.repository: no image is published; build the Dockerfile, push it to your registry, and name it here" }}
{{- end }}
{{- if not (regexMatch "^[a-z]" (include "serviced-sched.fullname" .)) }}
{{- $problems = append $problems "fullnameOverride: set it, since a Service's name cannot start with a digit as this release's does" }}
{{- end }}
{{- if regexMatch "^/zookeeper(/|$)" .Values.agent.root }}
{{- $problems = append $problems "agent.root: ZooKeeper keeps /zookeeper for itself; choose another" }}
{{- end }}

{{- if $zookeeper.enabled }}
  {{- if $zookeeper.externalServers }}
  {{- $problems = append $problems "zookeeper.externalServers: set zookeeper.enabled=false to use them" }}
  {{- end }}
  {{- if gt (int .Values.agent.sessionTimeoutSeconds) 60 }}
  {{- $problems = append $problems "agent.sessionTimeoutSeconds: the bundled ZooKeeper allows at most 60" }}
  {{- end }}
  {{- $limit := dig "resources" "limits" "memory" "" $zookeeper | toString }}
  {{- if regexMatch "^[0-9.]+[MG]i?$" $limit }}
    {{- $megabytes := mulf (regexFind "^[0-9.]+" $limit) (contains "G" $limit | ternary 1024 1) }}
    {{- if ge (float64 $zookeeper.heapMegabytes) $megabytes }}
    {{- $problems = append $problems "zookeeper.heapMegabytes: keep it below zookeeper.resources.limits.memory" }}
    {{- end }}
  {{- end }}
  {{- $installed := lookup "v1" "ConfigMap" .Release.Namespace (printf "%s-zookeeper" (include "serviced-sched.fullname" .)) }}
  {{- with regexFindAll "(?m)^server\\." (dig "data" "zoo.cfg" "" $installed) -1 | len }}
    {{- if ne . (int $zookeeper.replicas) }}
    {{- $problems = append $problems (printf "zookeeper.replicas: keep it at %d, since resizing in one step can split the ensemble and lose its data" .) }}
    {{- end }}
  {{- end }}
  {{- if not $zookeeper.authentication }}
  {{- $problems = append $problems "zookeeper.authentication: the bundled ZooKeeper always has passwords, and workers no longer need one; remove this value" }}
  {{- end }}
  {{- if $zookeeper.insecure }}
  {{- $problems = append $problems "zookeeper.insecure: it is only for an ensemble of your own" }}
  {{- end }}
{{- else if not $zookeeper.externalServers }}
{{- $problems = append $problems "zookeeper.externalServers: list the ensemble, since zookeeper.enabled is false" }}
{{- else if not (or $zookeeper.insecure (and $zookeeper.authentication $zookeeper.tls.secret)) }}
{{- $problems = append $problems "zookeeper.insecure: whoever can write to your ensemble is root on every worker; set zookeeper.tls.secret and keep zookeeper.authentication on, or set this on a network that you trust" }}
{{- end }}

{{- $policy := .Values.networkPolicy }}
{{- if and (eq $outside "NodePort") $workers.networks (not $policy.enabled) (not (has "0.0.0.0/0" $workers.networks)) (not (has "::/0" $workers.networks)) }}
{{- $problems = append $problems "networkPolicy.enabled: without it nothing limits the node port to workers.networks; keep it, or remove those" }}
{{- end }}
{{- if and $policy.apiFrom (not $workers.networks) (or $outside (eq $workers.mode "hostSocket")) }}
{{- $problems = append $problems "workers.networks: workers call the API, so networkPolicy.apiFrom would shut them out; list their addresses" }}
{{- end }}
{{- if and $policy.enabled $workers.networks (eq $workers.mode "external") (ne .Values.service.type "ClusterIP") (not $policy.apiFrom) }}
{{- $problems = append $problems "networkPolicy.apiFrom: workers.networks would shut out the other callers of the API's Service; list them" }}
{{- end }}
{{- if and (eq $outside "LoadBalancer") $workers.networks }}
  {{- $ofFamily := false }}
  {{- range $workers.networks }}
  {{- $ofFamily = or $ofFamily (eq (contains ":" .) (eq $.Values.ipFamily "IPv6")) }}
  {{- end }}
  {{- if not $ofFamily }}
  {{- $problems = append $problems (printf "workers.networks: list an %s range, or the load balancer would admit everyone" .Values.ipFamily) }}
  {{- end }}
{{- end }}
{{- if and (not $outside) (or $workers.external.service.nodePort (eq $workers.external.service.type "LoadBalancer")) }}
{{- $problems = append $problems "workers.external.service: there is such a Service only with workers.mode=external, and a type other than None" }}
{{- end }}

{{- if and $workers.external.addresses (ne $workers.mode "external") }}
{{- $problems = append $problems "workers.external.addresses: they are only for workers.mode=external" }}
{{- end }}

{{- if and (eq $workers.mode "hostSocket") (semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- $problems = append $problems "workers.mode: hostSocket needs Kubernetes 1.30, which is the first to tell a pod's node from its token" }}
{{- end }}
{{- if and (eq $workers.mode "hostSocket") (eq (toString $workers.hostSocket.group) "") }}
{{- $problems = append $problems (printf "workers.hostSocket.group: give the number that `stat -c %%g %s` prints on the nodes" $workers.hostSocket.path) }}
{{- end }}
{{- range $workers.dind.extraArgs }}
  {{- if regexMatch "^(-H|--host(=|$))" . }}
  {{- $problems = append $problems "workers.dind.extraArgs: the daemon is root on its node, so it may listen only on the pod's own socket" }}
  {{- else if hasPrefix "--cgroup-parent" . }}
  {{- $problems = append $problems "workers.dind.extraArgs: with another cgroup parent, containers would escape workers.dind.memory" }}
  {{- end }}
{{- end }}
{{- if eq $workers.mode "external" }}
  {{- range $key := list "labels" "namedResources" "registrySecret" "reserveCpu" "reserveMemory" "extraEnv" "pool" }}
    {{- $value := get $workers $key }}
    {{- if and $value (ne (printf "%s=%v" $key $value) "pool=default") }}
    {{- $problems = append $problems (printf "workers.%s: the chart runs no workers while workers.mode is external; set this on the hosts" $key) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $network := include "serviced-sched.clusterNetwork" . | fromYaml }}
{{- $hasNetwork := and (ne $workers.mode "external") (ne $network.kind "local") }}
{{- $isTuned := or (ne (int $network.port) 4981) (dig "clusterNetwork" "mtu" 0 $workers) }}
{{- if and (eq $workers.mode "external") (or $isTuned (ne $network.kind "wireguard")) }}
{{- $problems = append $problems "workers.clusterNetwork: the chart runs no workers while workers.mode is external; set this on the hosts" }}
{{- else if and $isTuned (not $hasNetwork) }}
{{- $problems = append $problems "workers.clusterNetwork.kind: local has no tunnel, so leave its port and mtu out" }}
{{- end }}
{{- if $hasNetwork }}
  {{- if and (eq $network.kind "vxlan") (eq .Values.ipFamily "IPv6") }}
  {{- $problems = append $problems "workers.clusterNetwork.kind: vxlan needs IPv4; use wireguard" }}
  {{- end }}
  {{- if and (eq $workers.mode "hostSocket") (eq (int $workers.hostSocket.port) (add $network.port 2 | int)) }}
  {{- $problems = append $problems "workers.hostSocket.port: the containers' DNS uses that port (workers.clusterNetwork.port + 2); change either setting" }}
  {{- end }}
  {{- range $workers.extraEnv }}
    {{- $stopsDns := and (eq .name "SERVICED_SCHED_DNS") (has (toString .value | lower) (list "false" "no" "off" "0")) }}
    {{- if or $stopsDns (eq .name "SERVICED_SCHED_DATA_DIR") }}
    {{- $problems = append $problems (printf "workers.extraEnv: the cluster network does not work with this %s; remove it, or set workers.clusterNetwork.kind=local" .name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $published := dig "service" dict $workers.dind }}
{{- if and $published.ports (ne $workers.mode "dind") }}
{{- $problems = append $problems "workers.dind.service.ports: there is such a Service only with workers.mode=dind" }}
{{- else if and (not $published.ports) (or $published.annotations (ne ($published.type | default "ClusterIP") "ClusterIP")) }}
{{- $problems = append $problems "workers.dind.service.ports: list the Service's ports" }}
{{- end }}
{{- if and .Values.networkPolicy.publishedFrom (not (and .Values.networkPolicy.enabled $hasNetwork (eq $workers.mode "dind"))) }}
{{- $problems = append $problems "networkPolicy.publishedFrom: it needs networkPolicy.enabled, and dind workers with the cluster network" }}
{{- end }}

{{- range $part := list "scheduler" "workers" }}
  {{- $taken := list "SERVICED_SCHED_CONFIG" "SERVICED_SCHED_NAME" "SERVICED_SCHED_ADVERTISE" "SERVICED_SCHED_LISTEN" "SERVICED_SCHED_TOKEN" "SERVICED_SCHED_PUBLIC_ADDRESS" "DOCKER_HOST" "DOCKER_CONFIG" "SERVICED_SCHED_NETWORK" "SERVICED_SCHED_NETWORK_PORT" "SERVICED_SCHED_NETWORK_SIDECAR" }}
  {{- range (get $.Values $part).extraEnv }}
    {{- if has .name $taken }}
    {{- $problems = append $problems (printf "%s.extraEnv: %s is given twice, or is one that the chart sets" $part .name) }}
    {{- end }}
    {{- $taken = append $taken .name }}
  {{- end }}
{{- end }}

{{- if not $secret.name }}
  {{- if or $secret.metricsTokenKey $secret.secretKeyKey $secret.schedulerPasswordKey $secret.workerPasswordKey (ne $secret.tokenKey "token") }}
  {{- $problems = append $problems "auth.existingSecret.name: name the Secret that holds these keys" }}
  {{- end }}
{{- else if eq $secret.name (printf "%s-tokens" (include "serviced-sched.fullname" .)) }}
{{- $problems = append $problems "auth.existingSecret.name: this is the generated Secret's name, and Helm would delete that Secret; copy it to a Secret with another name" }}
{{- else if and $secret.secretKeyKey (has $secret.secretKeyKey (list $secret.tokenKey $secret.metricsTokenKey)) }}
{{- $problems = append $problems "auth.existingSecret.secretKeyKey: it must not be a token, since whoever has that token could decrypt every secret" }}
{{- else if eq $secret.tokenKey ($secret.metricsTokenKey | default "") }}
{{- $problems = append $problems "auth.existingSecret.metricsTokenKey: it must not be the administrator's token" }}
{{- end }}

{{- $passwords := $zookeeper.authentication }}
{{- $passwordKeys := compact (list $secret.schedulerPasswordKey $secret.workerPasswordKey) }}
{{- $otherKeys := compact (list $secret.tokenKey $secret.metricsTokenKey $secret.secretKeyKey) }}
{{- if and $passwordKeys (ne (concat $passwordKeys $otherKeys | uniq | len) (add 2 (uniq $otherKeys | len))) }}
{{- $problems = append $problems "auth.existingSecret.workerPasswordKey: name both passwords' keys, and use neither for anything else" }}
{{- end }}
{{- if and $passwords (gt (len .Values.agent.root) 64) }}
{{- $problems = append $problems "agent.root: with zookeeper.authentication it may have up to 64 characters" }}
{{- end }}
{{- $fullname := include "serviced-sched.fullname" . }}
{{- if eq $secret.name (printf "%s-passwords" $fullname) }}
{{- $problems = append $problems "auth.existingSecret.name: this is the generated passwords' Secret; copy the passwords to a Secret with another name" }}
{{- end }}
{{- if not $passwords }}
  {{- if contains "zookeeper-scheduler-password-file" (dig "data" "agent.yaml" "" (lookup "v1" "ConfigMap" .Release.Namespace (printf "%s-scheduler" $fullname))) }}
  {{- $problems = append $problems "zookeeper.authentication: the store is protected, and would refuse schedulers with no passwords; keep it on" }}
  {{- end }}
{{- end }}
{{- if and $zookeeper.tls.clientSecret (not $zookeeper.tls.secret) }}
{{- $problems = append $problems "zookeeper.tls.secret: name the Secret whose CA issued zookeeper.tls.clientSecret" }}
{{- end }}
{{- if .Values.tls.workerSecret }}
{{- $problems = append $problems "tls.workerSecret: each worker now gets its own certificate when it joins; remove this value" }}
{{- end }}
{{- if and .Values.tls.secret .Values.tls.extraHosts }}
{{- $problems = append $problems "tls.extraHosts: they are for the generated certificate; list them in that of tls.secret" }}
{{- end }}

{{- if not (include "serviced-sched.hasRbac" .) }}
  {{- range $name, $source := include "serviced-sched.credentials" . | fromYaml }}
    {{- if $source.generated }}
    {{- $problems = append $problems (printf "auth.existingSecret: with rbac.create=false nothing generates the %s; name its key in a Secret of your own" $name) }}
    {{- end }}
  {{- end }}
  {{- if not .Values.tls.secret }}
  {{- $problems = append $problems "tls.secret: with rbac.create=false nothing generates the API's certificate; name a Secret of your own" }}
  {{- end }}
  {{- if and $zookeeper.enabled (not $zookeeper.tls.secret) }}
  {{- $problems = append $problems "zookeeper.tls.secret: with rbac.create=false nothing generates ZooKeeper's certificate; name a Secret of your own" }}
  {{- end }}
  {{- if include "serviced-sched.findsAddress" . }}
  {{- $problems = append $problems "workers.external.addresses: with rbac.create=false the schedulers cannot look their address up; list it" }}
  {{- end }}
{{- end }}

{{- if and .Values.ingress.enabled (not .Values.ingress.host) }}
{{- $problems = append $problems "ingress.host: give the API's host name" }}
{{- end }}
{{- if and .Values.networkPolicy.apiFrom (not .Values.networkPolicy.enabled) }}
{{- $problems = append $problems "networkPolicy.apiFrom: it needs networkPolicy.enabled" }}
{{- end }}

{{- range $name, $_ := .Values.definitions.files }}
  {{- if not (regexMatch "^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$" $name) }}
  {{- $problems = append $problems (printf "definitions.files: %q is not a valid name; use up to 63 letters, digits, dots, - and _" $name) }}
  {{- end }}
{{- end }}
{{- if and .Values.definitions.prune (not .Values.definitions.files) }}
{{- $problems = append $problems "definitions.prune: it affects only the apps in definitions.files; to empty an app, give it `services: []`" }}
{{- end }}

{{- $old := include "serviced-sched.oldObjects" . | fromYaml }}
{{- range $old.objects }}
  {{- if eq $old.version (dig "metadata" "labels" "app.kubernetes.io/version" "" (lookup .api .kind $.Release.Namespace .name)) }}
  {{- /* This comes last, so that nobody stops a cluster and only then learns of a bad value. */}}
  {{- $problems = $problems | default (list (include "serviced-sched.upgradeAdvice" $)) }}
  {{- end }}
{{- end }}

{{- with $problems }}
{{- fail (printf "\n%s" (join "\n" .)) }}
{{- end }}
