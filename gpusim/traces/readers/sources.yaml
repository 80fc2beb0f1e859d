# This file holds what the readers know about other programs. sources.py says what each key of a source means.
# A rule is SQL, in which $name is a column as text. A rule that names a column which the table lacks is ignored.

sources:
  - name: sacct # sacct.py tells it by its fields.
    row_is: event
    columns:
      arrival: # A job that is held, or waits for another, needs no GPU yet.
        - CASE WHEN $Eligible !~* '^(unknown|none)$' THEN $Eligible END
        - $Submit
        - $Start
      job: [$JobID, $JobIDRaw]
      cluster_name: [$Cluster, "''"]
      run_start: [$Start, "''"]
      submitted: [$Submit, "''"]
      run: [$job || ' ' || $cluster_name || ' ' || $submitted || ' ' || $run_start]
      whole_gpus: # gres/gpu:a100=2 is part of gres/gpu=2, so typed entries count only without an untyped one.
        - {in: &resources [AllocTRES, AllocGRES, ReqTRES, ReqGRES], find: '(?i)(?:^|,)\s*(?:gres[/:])?gpu[=:](\d+)(?:,|\(|$)'}
        - {in: *resources, sum: '(?i)gpu:[^=:,]+[=:](\d+)'}
      shares: [{in: *resources, find: '(?i)(?:^|,)(?:gres[/:])?(?:shard|mps)[^,]*[=:]0*([1-9])'}]
      gpus: ["CASE WHEN $whole_gpus ~ '[1-9]' THEN $whole_gpus WHEN $shares IS NOT NULL THEN '1' ELSE '0' END"]
    roles: {time: [arrival], duration: [Elapsed, ElapsedRaw], gpus: [gpus, ngpus, num_gpus, gpu_count], id: [run]}
    units: {Elapsed: s, ElapsedRaw: s}
    skip:
      it is a step of a job:
        - $job ~ '^[\d_+]+[.,]\w'
        - $is_step = 'true'
    drop:
      the job never ran:
        - $Start ~* '^(unknown|none)$'
        - $State ~* '^pending'
        - $Elapsed ~ '^[0:]+$'
        - $ElapsedRaw ~ '^0+$'
    patch:
      had not ended, and counts with its time so far: ["$End ~* '^(unknown|none)$'"]
      held shards or MPS shares of a GPU, which count as one whole GPU:
        - $shares IS NOT NULL AND coalesce($whole_gpus, '0') !~ '[1-9]'
    refuse: # Without -P, sacct cuts a cell that is too wide, and ends it in a plus.
      has a cell that sacct cut short; export it again with sacct -P:
        - $arrival ~ '\+$'
        - $Elapsed ~ '\+$'
        - $AllocTRES ~ '\+$' AND $AllocTRES !~ 'gpu=\d+,'
        - $AllocGRES ~ '\+$'
        - $ReqTRES ~ '\+$' AND $ReqTRES !~ 'gpu=\d+,'
        - $ReqGRES ~ '\+$'

  - name: swf
    row_is: event
    columns: {gpus: [$processors, $requested_processors]}
    roles: {time: [submit_s], duration: [run_time_s], id: []}
    skip: {it is a part of a job that has its own line: ["$status IN ('2.0', '3.0', '4.0')"]}
    drop: {the job never ran: [$run_time_s IS NULL, "$status = '5.0' AND $run_time_s = '0.0'"]}
    note: each of a job's processors counts as one GPU; workload.job_gpus replaces them

  - name: pbs
    has: [[record_type, job_id, qtime, Resource_List.ngpus]]
    row_is: event
    columns:
      arrival: ["nullif($etime, '0')", $qtime]
      run: [$job_id || ' ' || $start]
      node_gpus: [{in: [Resource_List.nodes], find: 'gpus=(\d+)'}] # TORQUE counts them for each node.
      gpus:
        - $Resource_List.ngpus
        - TRY_CAST($node_gpus AS DOUBLE) * TRY_CAST(coalesce($Resource_List.nodect, '1') AS DOUBLE)
        - "0"
    roles: {time: [arrival], start: [start], end: [end], duration: [], gpus: [gpus], id: [run]}
    skip:
      it is not the record of a job's end: ["$record_type NOT IN ('E', 'R')"]
      it is an array, whose jobs have their own records: ["$job_id ~ '\\[\\]'"]
    drop: {the job never ran: ["coalesce($start, '0') = '0'"]}

  - name: kubernetes
    has: [[metadata.creationTimestamp, spec.template.spec.containers], [metadata.creationTimestamp, spec.containers]]
    row_is: event
    columns:
      pod_gpus:
        - in: [spec.template.spec.containers, spec.containers]
          sum: 'limits"?: ?\{[^}]*\.com/gpu"?: ?"?(\d+)'
        - "0"
      parallelism: [$spec.parallelism, "1"]
      pods: ["least(TRY_CAST($parallelism AS DOUBLE), TRY_CAST($spec.completions AS DOUBLE))", $parallelism]
      gpus: [TRY_CAST($pod_gpus AS DOUBLE) * TRY_CAST($pods AS DOUBLE)]
      ended: # A Job that failed has no completionTime.
        - $status.completionTime
        - {in: [status.conditions], find: '"lastTransitionTime": "([^"]+)"[^}]*"type": "Failed"'}
        - {in: [status.containerStatuses], find: '"state": \{"terminated": \{[^}]*"finishedAt": "([^"]+)"'}
    roles: {time: [metadata.creationTimestamp], start: [status.startTime], end: [ended], gpus: [gpus], id: [metadata.uid]}
    drop: {the job never ran: [$status.startTime IS NULL]}

  # A proxy's duration includes any wait in the queue, so it is used only where the user names it.
  - name: access log
    row_is: event
    roles: {time: [time], duration: []}
  - name: w3c log
    row_is: event
  - name: envoy
    has: [[start_time, response_flags], [start_time, upstream_service_time], [start_time, upstream_cluster], [start_time, upstream_host]]
    row_is: event
    roles: {time: [start_time], duration: []}
    units: {duration: ms, upstream_service_time: ms}
  - name: traefik
    has: [[StartUTC, RequestMethod], [StartLocal, RequestMethod], [OriginDuration, DownstreamStatus]]
    row_is: event
    roles: {time: [StartUTC, StartLocal], duration: []}
    units: {Duration: ns, OriginDuration: ns}
  - name: ollama
    has: [[total_duration, eval_count]]
    row_is: event
    roles: {duration: [total_duration], tokens_in: [prompt_eval_count], tokens_out: [eval_count]}
    units: {total_duration: ns, eval_duration: ns}
  - name: opentelemetry spans
    has: [[spanId, startTimeUnixNano]]
    row_is: event
    skip:
      the span is not a server's:
        - $kind ~ '^[134]$|INTERNAL|CLIENT|PRODUCER' AND max($kind ~ '^[25]$|SERVER|CONSUMER')

  - &samples {name: prometheus, row_is: sample, roles: {time: [time], value: [value], series: [series]}}
  - {<<: *samples, name: victoriametrics}
  - {<<: *samples, name: cloudwatch}
  - <<: *samples
    name: datadog
    has: [[metric, scope, time, value]]
    columns:
      series: ["$metric || '{' || replace(replace($scope, ':', '='), '*', '') || '}'"]
  - <<: *samples
    name: azure monitor
    has: [[timeStamp, name.value, labels], [metricName, timeGrain]]
    columns:
      time: [$timeStamp, $time, $TimeGenerated]
      value: [$total] # Its count is that of the samples.
      series: [$name.value || $labels, "$metricName || '{resource=' || $resourceId || '}'", "$metricName || '{}'"]
  - <<: *samples
    name: google cloud monitoring
    has: [[metric.type, interval.endTime, labels]]
    columns:
      time: [CASE WHEN $metricKind = 'DELTA' THEN $interval.startTime END, $interval.endTime]
      value: [$value.int64Value, $value.doubleValue]
      series: [$metric.type || $labels]

# These patterns find the fields in a line of an access log. The first that matches wins.
access_log:
  request: # A match also shows that the line is a request.
    - '(?:^|[^,;:|\t\s] +|=)"([A-Z]{3,9} \S+) HTTP/[\d.]+"'
    - '\| +([A-Z]{3,9} +"/[^"]*)"' # Gin
    - '^\d{10}\.\d{3} +\d+ \S+ [A-Z_]+/\d{3} \d+ ([A-Z]+ \S+)' # Squid
  time: # The server's own time comes before one that a log collector put in front.
    - '\[(\d\d/[A-Za-z]{3}/\d{4}[: ]\d\d:\d\d:\d\d(?:\.\d+)?(?: [-+]\d{4})?)\]'
    - '^[^"]*?\[(ISO_DATE)\]'
    - '(?:^[^"]*?|(?:^|\s)(?:time|ts|timestamp)="?)(ISO_DATE)'
    - '(?:^|\[)([12]\d{9}\.\d{3})\b'
  status: ['HTTP/[\d.]+" (\d{3})\b', '\| (\d{3}) \|']
  user_agent: ['"((?:kube-probe|ELB-HealthChecker|GoogleHC|Prometheus|Envoy/HC|Consul Health|Blackbox Exporter)[^"]*)"']
  request_id:
    - '(?i)\b(?:req|request)[-_]?id[=:] ?"?([\w-]{2,})'
    - 'Z\] ".*"([0-9a-f]{8}-[0-9a-f-]{27})" "' # Envoy and Istio
    - '\] \[[^\]]*\] .* ([0-9a-f]{32})\s*$' # ingress-nginx
latencies: # Each pattern maps to the unit of its latency.
  'Z\] "[^"]*" \d+ \S+ (?:\S+ \S+ "[^"]*" )?\d+ \d+ (\d+) ': ms # Envoy and Istio
  ' -?\d+/-?\d+/-?\d+/-?\d+/\+?(\d+) \d{3} ': ms # HAProxy
  '^\d{10}\.\d{3} +(\d+) \S+ [A-Z_]+/': ms # Squid
  '^(?:\w+ )?\S+Z \S+ \S+:\d+ \S+ -?[\d.]+ ([\d.]+) -?[\d.]+ \d{3} ': s # AWS load balancers
  '\s(?:rt|request_time)="?(\d+\.\d+)': s # nginx
  '" \d+ (\d+\.\d{3}) \[': s # ingress-nginx
  '["\d] (\d+\.\d{3})(?: [-\d.]+)*\s*$': s # nginx, with $request_time at the end
  '" (\d{4,})\s*$': "" # Apache's %D, whose unit is that of workload.duration_unit
  '\s(\d[\d.m]*[µmn]?s)(?: \||\s*$)': "" # Traefik and Gin

# Each pattern may stand before the pairs of a key=value line. It maps to keys that the first lines may lack.
pair_prefixes:
  '[\d/]{10} [\d:]{8};(?<record_type>[A-Za-z]);(?<job_id>[^;]*);': # PBS and TORQUE
    [qtime, etime, start, end, Resource_List.ngpus, Resource_List.nodes, Resource_List.nodect]
  '(?<logged>ISO_DATE)(?: +[^\s=,;|]+){0,4} +': []
  '': []

# These patterns match "METHOD path", with ? for a method that is not logged.
polls: >-
  (?xi) ^(HEAD|OPTIONS)\s | /grpc\.(health|reflection)\. | /(Server|Model)(Live|Ready|Metadata)$
  | ^\S+\s\S*/(api/show|(de)?tokenize)$
  | ^(GET|\?)\s\S*/_?(health(z|y|[-_]?check|_generate)?|read(y|yz|iness)|live(z|ness|liness)?|alive|startupz?|heartbeat
  | metrics|prometheus|ping|status|stats|version|favicon\.ico|robots\.txt|v\d/models(/[^/:]+)?|api/(tags|ps)
  | get_(model|server)_info)/?$
work: >-
  (?xi) [/:_.](completions?|chat|generate|generations|embed(dings)?|predict(ions)?|infer(ence)?|invocations|invoke
  | messages|responses|rerank|classify|transcriptions|speech|realtime|txt2img|img2img)(_stream)?/?$
probe_agents: (?i)^(kube-probe|ELB-HealthChecker|GoogleHC|Prometheus|Envoy/HC|Consul Health|Blackbox Exporter)
